"""The sentences that say how a script's files and network were contained."""

from ...core.formats.results import IN_PLACE, Files, Network, Protection
from .verdict import some

_PROTECTIONS: dict[Protection, str] = {
    "overlay": "An overlay mount kept your files unchanged.",
    "read_only": "Your files are unchanged. No overlay could cover some of the folders that the "
    "job uses, so those were mounted read-only, and writes to them were redirected.",
    "landlock": "Landlock kept your files unchanged, and the job's writes were redirected.",
    "none": "Your files may have changed. The job's writes were redirected where that was "
    "possible, but the kernel did not enforce it for all of its processes.",
    "python": "No overlay mount could be used where the script writes, so existing files were "
    "protected from Python's own writes, torch.save and safetensors, and not from other native "
    "code or programs.",
}


def _files(found: Files) -> str:
    sentences = [_PROTECTIONS[found.protection]]
    if found.spared:
        sentences.append(f"The script would have changed or removed {some(found.spared)}.")
    if found.refused:
        sentences.append(
            f"A write to {some(found.refused)} could not be redirected, and was refused. If the "
            f"job cannot do without it, pass --allow-writes."
        )
    if found.dropped:
        sentences.append(
            f"These files were not kept, because the optimizer was given substitute gradients "
            f"before they were written: {some(found.dropped)}."
        )
    if found.created:
        created = some(found.created, 20)
        if found.kept_in is None:
            sentences.append(f"The files that the script created were discarded: {created}.")
        elif found.kept_in == IN_PLACE:
            sentences.append(f"The script's new files were left where it made them: {created}.")
        else:
            sentences.append(f"The script's new files are in {found.kept_in}: {created}.")
    return " ".join(sentences)


def _network(found: Network) -> str:
    if found.allowed:
        return "With --allow-network, whatever the job sends was sent once in each run."
    sentences = ["The job uploaded nothing."]
    if found.stopped:
        sentences.append(
            f"The check stopped {some(found.stopped)}. Pass --allow-network to permit that."
        )
    if found.downloaded_from:
        sentences.append(f"Its downloads from {some(found.downloaded_from)} were fetched once.")
    return " ".join(sentences)


def lines(files: Files | None, network: Network | None) -> dict[str, str]:
    """Return the report's Files and Network lines, leaving out any that does not apply."""
    found = {"Files": files and _files(files), "Network": network and _network(network)}
    return {label: text for label, text in found.items() if text}
