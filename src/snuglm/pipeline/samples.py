"""A few texts from a finished model, to show what it has learned."""

from collections.abc import Sequence

from snuglm.config.fields import Fields
from snuglm.config.reading import Reading
from snuglm.data.chat.reading import read_conversations
from snuglm.data.chat.summary import Tally
from snuglm.data.text.shards import Dataset
from snuglm.infer.model import load
from snuglm.store.run import RunFolder

SAMPLES, PROMPT_TOKENS, NEW_TOKENS = 2, 12, 100


def draw_samples(run: RunFolder, device: str, chat: Sequence[str], reading: Reading) -> list[dict[str, str]]:
    """Replies to the first questions of the conversations, or continuations of held-out text."""
    model = load(run.folder, device)
    if chat and run.chat.exists:
        rows = read_conversations(chat, reading, Fields(), Tally())
        turns = (message for row in rows for message in row.conversation.messages)
        questions = (message.content for message in turns if message.role == "user")
        short = (text for text in questions if len(model.tokenizer.encode(text)) < model.spec.context // 2)
        asked = zip(range(SAMPLES), short, strict=False)
        return [
            {"prompt": text, "text": model.chat(text, max_tokens=NEW_TOKENS, seed=n)} for n, text in asked
        ]
    dataset = Dataset.open(run.folder / "data")
    split = dataset.val if dataset.val.tokens > 1 else dataset.train
    samples = []
    for number in range(SAMPLES):
        start = split.tokens * (2 * number + 1) // (2 * SAMPLES)
        passage = model.tokenizer.decode(split.read(start, min(200, split.tokens - start)).tolist())
        # From the start of a line, and up to the end of a word.
        ids = model.tokenizer.encode(passage.partition("\n")[2].lstrip("\n") or passage)
        prompt = model.tokenizer.decode(ids[: min(PROMPT_TOKENS, model.spec.context // 2)]).rstrip("\ufffd ")
        samples.append({"prompt": prompt, "text": model.generate(prompt, max_tokens=NEW_TOKENS, seed=number)})
    return samples
