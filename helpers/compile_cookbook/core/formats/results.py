"""The result of a check as plain data. docs/results.md describes each field."""

import math
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Annotated, Any, Literal

from pydantic import Field

from .outline import Box, Mesh, PipelinePass
from .serialize import Number

TROUBLESHOOTING = "docs/troubleshooting.md"
IN_PLACE = "."  # The `kept_in` of a result from before new files were moved under --out.
LAUNCHER_RANK = -1  # The `rank` of a failure that happened in a framework's launcher.

Verdict = Literal[
    "pass", "mismatch", "not_compiled", "error", "timeout", "inconclusive", "unsupported"
]
# What kept a script from changing the user's files. Only older result files have "python".
Protection = Literal["overlay", "read_only", "landlock", "none", "python"]
# Of several differences in one step, the one whose kind comes first here is reported. An "output"
# is a tensor that a call of compiled code returned or changed.
Kind = Literal["loss", "gradient", "update", "buffer", "replica", "output"]
UNCLIPPED = " before any clipping"  # This ends the name of a gradient as `backward` left it.
TOTAL_NORM = f"the whole model{UNCLIPPED}"  # A recipe records only the norm of this gradient.


class Problem(StrEnum):
    """Why two tensors cannot be compared numerically. Result files store these values."""

    MISSING = "is missing from the record"
    EXTRA = "is recorded but not in the model"
    NONE = "is None"
    NOT_NONE = "is set where None is expected"
    NOT_FINITE = "is not finite"
    NOT_COVERED = "has shards that do not add up to the whole"
    REVERSED = "goes in the wrong direction"
    LOST = "leaves the weight unchanged"


class Obstacle(StrEnum):
    """Why a check is inconclusive."""

    OBSERVER_FAILED = auto()
    RUNS_ONLY_ONCE = auto()
    TOO_FEW_STEPS = auto()
    NO_STEP = auto()
    UNEQUAL_STEPS = auto()
    OTHER_PARAMETERS = auto()
    SKIPPED_STEP = auto()
    UNEQUAL_START = auto()
    NOT_REPEATABLE = auto()
    OTHER_RANDOM_NUMBERS = auto()
    NO_PROCESS_GROUP = auto()
    MAYBE_SHARDS = auto()
    ON_SOME_RANKS = auto()
    REDUCTION_UNKNOWN = auto()
    REFERENCE_FAILED = auto()
    EAGER_FAILED = auto()
    EAGER_RUN_COMPILED = auto()
    EAGER_RUN_SHORT = auto()
    NO_GRADIENTS = auto()
    NO_LOSS = auto()
    SWAMPED = auto()
    UNINITIALISED = auto()
    STILL_RECOMPILING = auto()
    CALIBRATION_FAILED = auto()
    NEEDS_GPU = auto()  # Its verdict is unsupported.
    WRITE_REFUSED = auto()
    NEEDS_NETWORK = auto()


class Note(StrEnum):
    """What a reader must know about how a check was run, beyond its verdict."""

    REDUCED_DEPTH = auto()
    RANDOM_MODEL = auto()
    FALLBACK_RANDOM = auto()
    DROPOUT_OFF = auto()
    WIDER_TOLERANCE = "wider_allowance"
    TF32 = auto()
    RESTART = auto()
    BF16_PARAMETERS = auto()
    UNCOMPILED_STEPS = auto()
    OVERRIDDEN = auto()
    MODEL_UNUSED = auto()
    MODE_UNUSED = auto()
    DIST_BACKEND_UNUSED = auto()
    OPTIMIZE_DDP_UNUSED = auto()
    EXPOSED_STORE = auto()
    XLA = auto()
    ENDED_EARLY = auto()
    STEPS_LEFT_OUT = auto()
    SAME_LOSS = auto()  # Only in older files.
    NO_REFERENCE = auto()  # Only in older files.
    WATCHED_LONGER = auto()
    WATCH_CUT_SHORT = auto()
    LIMIT_ELSEWHERE = auto()
    NOT_INSPECTED = "not_audited"
    PROJECTED = "sketched"
    ONE_UPDATE = auto()
    CUDA_EMULATED = "rehearsal"
    OWN_RANKS = auto()
    REPLICAS_NOT_CHECKED = auto()
    NUDGED = auto()
    REFEREED = auto()
    EPOCHS_SHORTENED = auto()
    EPOCHS_KEPT = auto()
    STOPPED_SOONER = auto()
    WITHOUT_INDUCTOR = auto()
    UNTESTED_TORCH = auto()
    SCHEDULE_FOLLOWED = auto()
    LOW_PRECISION_OPTIMIZER = auto()
    RESUMES_ELSEWHERE = auto()
    COMPARED_WHEN_HELD = auto()


class WarningKind(StrEnum):
    """A likely mistake in a job, which it can have even if it agrees with eager."""

    LITTLE_COMPILED = auto()
    LOSS_NOT_FINITE = auto()
    SAME_BATCHES = auto()
    NEVER_UPDATED = auto()
    PREFIX_IN_LOAD = auto()
    PREFIX_IN_COPY = auto()
    CHECKPOINT_DOES_NOT_LOAD = auto()
    GRADIENTS_NOT_TESTED = auto()
    NOTHING_SHARDED = auto()
    DIFFERS_FROM_ONE_PROCESS = auto()
    NOT_RESTORED = auto()
    RESUME_FAILS = auto()
    SAME_NOISE = auto()
    SAME_IN_WORKERS = auto()
    SAME_EACH_EPOCH = auto()
    RATES_DIFFER = auto()
    UNTIED_WEIGHTS = auto()
    NEVER_CLEARED = auto()
    UPDATES_ROUNDED_AWAY = auto()
    RATE_IS_ZERO = auto()


class Question(StrEnum):
    """The lines of a result's checklist, in their order. Result files store the values."""

    JOB_RUNS = auto()
    COMPILED_CODE_RAN = auto()
    MATCHES_EAGER = auto()
    MATCHES_ONE_PROCESS = auto()
    REPLICAS_AGREE = auto()
    MODEL_IS_DIVIDED = auto()
    DATA_AND_UPDATES = auto()
    LOADS_AND_COPIES = auto()
    CHECKPOINT_LOADS = auto()
    RESUMES_CORRECTLY = auto()
    KEEPS_BASELINE = auto()  # It is asked only with --baseline.
    # Only `compare` asks the remaining questions.
    SAME_START = auto()
    SAME_DATA = auto()
    LOSSES_AGREE = auto()
    GRADIENTS_AGREE = auto()
    UPDATES_AGREE = auto()


class CompilerPart(StrEnum):
    """The part of torch.compile that causes a fault. Result files store these values."""

    CACHE = "the compile cache"
    DDP_OPTIMIZER = "DDPOptimizer"
    INDUCTOR = "Inductor"
    BACKEND = "the script's own backend"
    AOT_AUTOGRAD = "AOTAutograd"
    DYNAMO = "Dynamo"


class CheckpointFault(StrEnum):
    KEYS = auto()
    SHAPE = auto()
    VALUES = auto()


class Remark:
    """Something to tell the user. report/sentences/ turns its kind and facts into a sentence."""

    def __init__(self, kind: Obstacle | Note | CheckpointFault | WarningKind, **facts: Any) -> None:
        self.kind, self.facts = kind, facts


@dataclass(frozen=True)
class Failure:
    rank: int
    summary: str
    story: str  # A traceback, a stack, or the end of the log.
    # A rank that is "running" or "finished" did not fail itself.
    state: Literal["failed", "running", "finished"] = "failed"
    exception: str | None = None  # The name of the exception's class, if one was raised.
    where: str | None = None  # The innermost line of a script's own code.

    @property
    def who(self) -> str:
        return "the launcher" if self.rank == LAUNCHER_RANK else f"rank {self.rank}"


@dataclass(frozen=True)
class Comparison:
    """One tensor, at one step, on one rank. Errors are relative to the tensor's own size."""

    step: int
    rank: int
    kind: Kind
    name: str
    error: Number
    allowance: Number  # The tolerance. Result files store it under this name.
    # This is False when rounding alone would need a tolerance above the cap.
    judgeable: bool = True
    # This is set when the tensors cannot be compared. For a wrong shape it is text with both
    # shapes.
    problem: Annotated[Problem | str | None, Field(union_mode="left_to_right")] = None
    scale: Number | None = None  # Set when the tensor is the expected one times this factor.
    # This is False if the expected tensor is so small that a wholly wrong one would pass too.
    has_signal: bool = True

    @property
    def is_supplementary(self) -> bool:
        """Whether the check can still pass if this comparison cannot be judged."""
        return self.kind == "output" or self.name.endswith(UNCLIPPED)

    @property
    def failed(self) -> bool:
        return self.problem is not None or self.error > self.allowance

    @property
    def ratio(self) -> float:
        """The error as a multiple of the tolerance. Above 1, the comparison has failed."""
        return math.inf if self.problem else self.error / self.allowance


@dataclass(frozen=True)
class Bucket:
    index: int  # Bucket 0 is the first one whose gradients are ready.
    bytes: int
    parameters: list[str]


@dataclass(frozen=True)
class GraphBreak:
    reason: str
    where: str
    left_eager: str | None = None  # The function that Dynamo gave up on because of it.
    # The fields below describe the same break further. Older files have none of them.
    kind: str = field(default="", compare=False)  # Dynamo's title for this kind of break.
    code: str = field(default="", compare=False)  # The text of the line at `where`.
    hints: tuple[str, ...] = field(default=(), compare=False)
    link: str = field(default="", compare=False)  # PyTorch's page about this kind of break.
    # How often a usual step reaches it. None if no graph begins or ends there to be counted.
    per_step: int | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Recompile:
    step: int
    function: str
    reason: str  # The guard that failed.
    # Older files have none of the fields below.
    where: str = ""
    code: str = ""  # The text of the line at `where`.
    seconds: float = 0.0  # How long it took to compile the forward pass again.


@dataclass(frozen=True)
class GaveUp:
    """From `step` on, code that should be compiled ran eagerly.

    The other fields are set if a recompile limit was the reason.
    """

    step: int
    function: str | None = None
    limit: str | None = None  # Such as recompile_limit=8.
    guard: str | None = None
    where: str | None = None


@dataclass(frozen=True)
class CheckWarning:
    kind: WarningKind
    message: str
    fix: str
    troubleshooting: str


@dataclass(frozen=True)
class ChecklistLine:
    question: Question
    # `unknown` means that the question was asked and could not be answered.
    status: Literal["ok", "warning", "failed", "unknown", "skipped"]
    text: str  # What was covered, what was found, or why the question was skipped.
    troubleshooting: str | None = None


@dataclass(frozen=True)
class Files:
    """What happened to the files that a checked script wrote."""

    protection: Protection
    created: list[str]  # The new files of the compiled run.
    # The script tried to change or remove these files, and was kept from doing so.
    spared: list[str]
    # These new files were discarded, because they came from training on substitute gradients.
    dropped: list[str] = field(default_factory=list)
    kept_in: str | None = None  # The folder that now has the new files. None if they are gone.
    refused: list[str] = field(default_factory=list)  # Writes that could not be redirected.


@dataclass(frozen=True)
class Network:
    allowed: bool
    downloaded_from: list[str] = field(default_factory=list)
    stopped: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Trial:
    """One change that the search for a cause tried, and whether the check passed with it."""

    change: str
    passed: bool | None  # None if the trial itself could not be judged.


@dataclass(frozen=True)
class Cause:
    """What further runs revealed about a fault that appears only under torch.compile."""

    part: CompilerPart | None = None
    module: str | None = None  # The module's name in the plain model. The model itself is "".
    # What first differs from eager in that module.
    departs: Literal["output", "gradient", "parameter"] | None = None
    where: str | None = None
    change: str | None = None  # The smallest change with which the check passed.
    trials: list[Trial] = field(default_factory=list)
    runs: int = 0


@dataclass
class RankFacts:
    """What one rank built and what it compiled."""

    nesting: str = ""
    group_size: int | None = None
    mesh: str = ""
    held_share: float = 0.0
    compiled_share: float = 0.0
    graphs: int = 0
    # A hash of the operations of each graph that was used in training, without their arguments.
    graph_digests: list[str] = field(default_factory=list)
    uncompiled_steps: list[int] = field(default_factory=list)
    breaks: list[GraphBreak] = field(default_factory=list)
    recompiles: list[Recompile] = field(default_factory=list)
    splits: list[list[Bucket]] = field(default_factory=list)
    ddp_buckets: list[Bucket] = field(default_factory=list)
    losses: list[Number | None] = field(default_factory=list)  # One for each step recorded.
    optimize_ddp: bool | str | None = None  # The value that the rank had during its steps.
    dist_backend: str = ""  # The backend that the process group really used.
    checkpoint: str = ""  # What came of loading the run's checkpoint into the plain model.
    checkpoint_loads: bool | None = None
    gave_up: GaveUp | None = None
    # The pictures are drawn from the fields below. Older files have none of them.
    outline: list[Box] = field(default_factory=list)  # One box for each model or pipeline stage.
    device_mesh: Mesh | None = None  # The largest one that the rank built.
    pipeline_passes: list[PipelinePass] = field(default_factory=list)  # Those of the last step.
    # The parameters in the order that the model declares them. It is set with `ddp_buckets`.
    parameter_order: list[str] = field(default_factory=list)

    @property
    def uses_ddp(self) -> bool:
        return "DistributedDataParallel" in self.nesting  # The name of torch's class.


@dataclass(repr=False)
class ResultData:
    name: str
    recipe: str
    recommended: bool
    verdict: Verdict
    reason: str
    world_size: int
    backend: str
    optimize_ddp: bool | str
    device: str
    dist_backend: str
    mode: str
    model: str
    precision: str
    steps: int
    batch_size: int
    seed: int
    hardware: str
    versions: dict[str, str]
    tp_size: int = 1
    compiled_graphs: list[int] = field(default_factory=list)
    culprit: Comparison | None = None
    without_compile_too: bool | None = None
    worst: list[Comparison] = field(default_factory=list)
    control_worst: list[Comparison] = field(default_factory=list)  # `worst` for the eager run.
    compared: int = 0
    ranks: list[RankFacts] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    eager_failure: Failure | None = None  # It is set if the eager run failed in another way.
    float32_flags: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    note_kinds: list[Note | None] = field(default_factory=list)  # One for each note.
    seconds: float = 0.0
    warnings: list[CheckWarning] = field(default_factory=list)
    checklist: list[ChecklistLine] = field(default_factory=list)  # Older files have none.
    cause: Cause | None = None
    fix: str | None = None
    troubleshooting: str | None = None
    # The next four fields are set only when a script was checked.
    files: Files | None = None
    network: Network | None = None
    command: list[str] | None = None  # What a user would type to run it without the check.
    arguments: list[str] | None = None
    # Each sentence names one way in which this result is worse than the one given as --baseline.
    regressions: list[str] = field(default_factory=list)
    # These are a recipe's parameters.
    pp_size: int = 1
    cp_size: int = 1
    sequence_length: int | None = None
    depth: int | None = None
    experts: int | None = None
    label: str = ""  # What the check does, in words. Text between backticks is code.
    # Neither of these is part of the JSON.
    returned: list[Any] = field(default_factory=list, compare=False)
    logs: dict[str, str] = field(default_factory=dict, compare=False)
