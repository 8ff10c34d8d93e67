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
        sentences.append(f"Not kept, since no real gradients made them: {some(found.dropped)}.")
    if found.created:
        fates = {None: "were not kept", IN_PLACE: "were left where it made them"}
        fate = fates.get(found.kept_in, f"are in {found.kept_in}")
        sentences.append(f"Its new files {fate}: {some(found.created, 20)}.")
    return " ".join(sentences)


def _network(found: Network) -> str:
    if found.allowed:
        return "With --allow-network, whatever the job sends was sent once in each run."
    sentences = ["The job uploaded nothing."]
    if found.stopped:
        sentences.append(f"The check stopped {some(found.stopped)}. --allow-network permits that.")
    if found.downloaded_from:
        sentences.append(f"Its downloads from {some(found.downloaded_from)} were fetched once.")
    return " ".join(sentences)


def lines(files: Files | None, network: Network | None) -> dict[str, str]:
    found = {"Files": files and _files(files), "Network": network and _network(network)}
    return {label: text for label, text in found.items() if text}
