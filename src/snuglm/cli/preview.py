"""snug sft --preview"""

from rich.text import Text

from snuglm.cli.console import VISIBLE, out, show_table
from snuglm.data.chat.preview import Preview


def show(result: Preview) -> None:
    console = out()
    coloured = console.is_terminal and console.color_system is not None and not console.no_color
    for spans in result.samples:
        text = Text()
        for span in spans:
            shown = span.text.translate(VISIBLE)
            if span.trained:
                text.append(shown if coloured else f"[[{shown}]]", style="bold green")
            else:
                text.append(shown, style="dim")
        console.print(text, end="\n\n", soft_wrap=True)
    split = f", as {result.examples:,} examples" if result.examples != result.summary.trained else ""
    rows = [
        (
            "Trained",
            f"{result.target_tokens:,} tokens, shown {'in green' if coloured else 'in [[brackets]]'}",
        ),
        ("Rows read", f"{result.summary.read:,}"),
        ("Conversations", f"{result.summary.trained:,}{split}"),
        ("Held out", f"{result.held_out:,} for validation"),
        ("Length", f"{result.mean_length:,.0f} tokens on average, {result.longest:,} at most"),
        ("Dropped", f"{result.dropped:,}"),
        ("Truncated", f"{result.truncated:,}, at a context of {result.context:,}"),
        ("Fingerprint", result.fingerprint[:16]),
    ]
    show_table((), rows)
