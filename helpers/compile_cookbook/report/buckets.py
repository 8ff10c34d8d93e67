"""DDPOptimizer's buckets beside the ones that DDP really all-reduced."""

from dataclasses import dataclass

from ..core.formats.results import Bucket, RankFacts
from . import html


@dataclass(frozen=True, repr=False)
class BucketTable:
    """A table of rank 0's buckets.

    Index 0 is the bucket whose gradients are ready first, so it holds the model's last layers.
    """

    facts: RankFacts

    def _sections(self) -> list[tuple[str, list[Bucket], str]]:
        """Return each section's title, its buckets, and the text to show if it has none."""
        facts = self.facts
        splits = facts.splits or [[]]
        sections = [
            (
                "DDPOptimizer's pieces" + (f", graph {number}" if len(splits) > 1 else ""),
                split,
                "DDPOptimizer handled no graph.",
            )
            for number, split in enumerate(splits, start=1)
        ]
        return [*sections, ("DDP's buckets", facts.ddp_buckets, "None were recorded.")]

    def __repr__(self) -> str:
        lines = []
        for title, buckets, if_empty in self._sections():
            lines.append(title)
            rows = [f"  {b.index:>2} {b.bytes:>12,}  {_span(b)}" for b in buckets]
            lines += rows or [f"  {if_empty}"]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return html.render("buckets.html", sections=self._sections(), span=_span)


def _span(bucket: Bucket) -> str:
    names = bucket.parameters
    if len(names) <= 2:
        return ", ".join(names) or "none"
    return f"{names[0]} to {names[-1]} ({len(names)})"
