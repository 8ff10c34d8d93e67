"""The checklist of a result, which reads the same in a terminal, in HTML and in JUnit XML."""

from ..core.formats.results import ChecklistLine, Question

TITLES = {
    Question.JOB_RUNS: "The job runs",
    Question.COMPILED_CODE_RAN: "Compiled code ran",
    Question.MATCHES_EAGER: "Matches eager",
    Question.MATCHES_ONE_PROCESS: "Matches one process",
    Question.REPLICAS_AGREE: "Replicas agree",
    Question.MODEL_IS_DIVIDED: "Model is divided",
    Question.DATA_AND_UPDATES: "Data and updates",
    Question.LOADS_AND_COPIES: "Loads and copies",
    Question.CHECKPOINT_LOADS: "Checkpoint loads",
    Question.RESUMES_CORRECTLY: "Resumes correctly",
    Question.KEEPS_BASELINE: "Keeps the baseline",
    Question.SAME_START: "Same weights",
    Question.SAME_DATA: "Same data",
    Question.LOSSES_AGREE: "Losses agree",
    Question.GRADIENTS_AGREE: "Gradients agree",
    Question.UPDATES_AGREE: "Updates agree",
}
COLOURS = {
    "ok": "#1a7f37",
    "warning": "#9a6700",
    "failed": "#cf222e",
    "unknown": "#6e7781",
    "skipped": "#6e7781",
}


def text_of(line: ChecklistLine) -> str:
    return f"{line.text} See {line.troubleshooting}" if line.troubleshooting else line.text


def as_text(checklist: list[ChecklistLine]) -> list[str]:
    width = max(map(len, TITLES.values()))
    return [f"{one.status:<9}{TITLES[one.question]:<{width}}  {text_of(one)}" for one in checklist]
