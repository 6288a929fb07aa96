"""snug auto"""

from typing import TYPE_CHECKING

from rich.text import Text

from snuglm.cli.console import VISIBLE, out, show_table
from snuglm.cli.train import figures, next_step
from snuglm.config.jobs import AutoJob

if TYPE_CHECKING:
    from snuglm.pipeline.auto import AutoResult

Settings = AutoJob


def show(result: "AutoResult") -> None:
    if result.samples:
        prompt, text = (result.samples[0][key].translate(VISIBLE) for key in ("prompt", "text"))
        out().print("\nSample", style="bold")
        out().print(Text.assemble((prompt, "dim"), "\n" if result.chat else "", text, "\n"), soft_wrap=True)
    rows = figures(result)
    if result.chat and result.chat.val_loss is not None:
        rows.append(("Chat tuning", f"step {result.chat.step:,}, reply loss {result.chat.val_loss:.3f}"))
    places = {"Model": result.export, "Report": result.report, "Published": result.published}
    rows += [(name, str(place)) for name, place in places.items() if place]
    show_table((), [*rows, next_step(result, "chat" if result.chat else "generate")])
