"""Made-up tasks to tune on, as spreadsheets.

python examples/tasks.py orders orders.csv [--rows 300] [--seed 0]
"""

import argparse
import csv
import datetime
import json
import random
from pathlib import Path

FIRST = "Ada Bruno Chen Dara Elif Farid Greta Hugo Imani Jonas Keiko Luis Mira Noor Oskar Priya Rosa Sami"
LAST = "Abbot Berg Costa Diallo Evans Fuchs Gupta Haddad Ito Jensen Kowalski Lopez Moreau Novak Okafor Park"
CITIES = "Lisbon Oslo Nairobi Osaka Denver Leeds Porto Graz Lima Perth Tunis Hanoi Quebec Turin Cork Riga"
GOODS = "lamps chairs kettles notebooks helmets candles towels mirrors ladders pillows baskets clocks"
ORDERS = (
    "{name} in {city} wants {count} {item}.",
    "Please send {count} {item} to {name}, who lives in {city}.",
    "New order from {city}: {item}, {count} of them, for {name}.",
    "Hi, this is {name}. Could you ship {count} {item} to my shop in {city}?",
    "We owe {name} ({city}) another {count} {item}.",
    "{count} {item} are to go to {city}. The customer is {name}.",
)
# For each team, what a ticket may be about and what may be the matter with it.
TEAMS = {
    "billing": ("my invoice|the monthly bill|my card payment|the last charge", "is too high|was taken twice"),
    "shipping": ("my parcel|the delivery|the courier|my package", "has not arrived|went to another street"),
    "returns": ("my refund|the return label|the exchange", "is still not approved|was turned down"),
    "login": ("my password|the sign-in code|my username", "is not accepted|no longer works"),
    "hardware": ("the screen|the battery|the power button|the fan", "is broken|gets very hot"),
    "network": ("the wifi|my router|the VPN|our connection", "keeps dropping|is terribly slow"),
    "mobile": ("the iPhone app|the Android app|the app on my phone", "crashes at once|will not update"),
    "privacy": ("my personal data|my tracking history|my stored profile", "must be erased|was shared"),
    "sales": (
        "a quote for ten seats|a bulk discount|the enterprise plan",
        "would interest us|is what we need",
    ),
    "careers": ("my job application|the interview|my resume", "got no answer|needs to be changed"),
    "press": ("our news story|the magazine article|my podcast", "needs a comment|is about your company"),
    "legal": ("the contract|your trademark|the licence terms", "may be in dispute|worries our lawyer"),
}
OPENINGS = (
    "",
    "Hello, ",
    "Hi team, ",
    "Sorry to bother you, but ",
    "Good morning. ",
    "Urgent: ",
    "Once again, ",
)
CLOSINGS = ("", " Thanks.", " Can you help?", " Please call me.", " What should I do?", " Regards, {name}")
DATES = ("%d %B %Y", "%B %d, %Y", "%A %d %b %Y", "%b %d %Y")
EVENTS = (
    "The meeting is on {}.",
    "She was born on {} at home.",
    "Due {}, no later.",
    "Signed on {} by {name}.",
)
VISITS = (
    "{name} is coming from {city} to see the {item}.",
    "Our guest from {city}, {name}, buys {item}.",
    "About the {item}: expect {name} of the {city} office.",
    "{city} is sending {name} to talk about {item}.",
)


def _name(draw: random.Random) -> str:
    return f"{draw.choice(FIRST.split())} {draw.choice(LAST.split())}"


def orders(draw: random.Random) -> tuple[str, str]:
    """A sentence to a JSON record."""
    name, city, item = _name(draw), draw.choice(CITIES.split()), draw.choice(GOODS.split())
    count = draw.randint(2, 99)
    record = {"customer": name, "city": city, "item": item, "quantity": count}
    return draw.choice(ORDERS).format(name=name, city=city, item=item, count=count), json.dumps(record)


def tickets(draw: random.Random) -> tuple[str, str]:
    """A ticket to one of a dozen teams."""
    team = draw.choice(list(TEAMS))
    subject, matter = (draw.choice(choices.split("|")) for choices in TEAMS[team])
    text = f"{draw.choice(OPENINGS)}{subject} {matter}.{draw.choice(CLOSINGS).format(name=_name(draw))}"
    return text[0].upper() + text[1:], team


def queues(draw: random.Random) -> tuple[str, str]:
    """A ticket to a code that says nothing of its meaning."""
    text, team = tickets(draw)
    return text, f"Q-{11 + 7 * sorted(TEAMS).index(team)}"


def dates(draw: random.Random) -> tuple[str, str]:
    """A date in a sentence to its ISO form."""
    day = datetime.date(1960, 1, 1) + datetime.timedelta(draw.randrange(25_000))
    return draw.choice(EVENTS).format(day.strftime(draw.choice(DATES)), name=_name(draw)), day.isoformat()


def badges(draw: random.Random) -> tuple[str, str]:
    """A sentence to a badge: the surname in capitals, the initial, and the desk of the person's city."""
    (first, last), city = _name(draw).split(), draw.choice(CITIES.split()[:8])
    text = draw.choice(VISITS).format(name=f"{first} {last}", city=city, item=draw.choice(GOODS.split()))
    return text, f"{last.upper()}, {first[0]}. / desk {'KDRBTMFW'[CITIES.split().index(city)]}"


TASKS = {task.__name__: task for task in (orders, tickets, queues, dates, badges)}


def rows_of(task: str, count: int, seed: int) -> list[tuple[str, str]]:
    draw = random.Random(seed)
    return [TASKS[task](draw) for _ in range(count)]


def write_task(task: str, path: Path, count: int = 300, seed: int = 0) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("prompt", "reply"), *rows_of(task, count, seed)])
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("out", type=Path)
    parser.add_argument("--rows", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    write_task(options.task, options.out, options.rows, options.seed)
