"""The suite file's keys and their types."""

import re
import shlex
import zoneinfo
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, BeforeValidator, Field, create_model, field_validator, model_validator

from instep.gates.limits import Accuracy, BaselineFile, HistoryFile, Options, Parity, Positive, Seeds, SpeedLimits
from instep.gates.registry import GATES
from instep.launch.engines.slurm_options import SlurmOptions
from instep.records.containers import Runtime
from instep.records.guarding import GuardChoice
from instep.runs.pruning import KEPT_RUNS
from instep.stepcheck.rules.registry import check_allowed

MAX_RANKS = 4096


def _words(value: Any) -> Any:
    """One line stands for its words, split as a shell would. Nothing else of a shell applies."""
    if not isinstance(value, str):
        return value
    words = shlex.split(value)
    if operators := {"&&", "||", "|", ";", ">", ">>", "<", "2>&1"}.intersection(words):
        raise ValueError(f"holds `{min(operators)}`, but no shell runs it. Write [bash, -c, '...'] or a shell script")
    return words


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("holds a NUL character, which no path, argument or variable can")
    return text


def _variable(name: str) -> str:
    if not re.fullmatch(r"[^=\0\s]+", name):
        raise ValueError("is not the name of a variable. Write NAME: value")
    return name


def _known_cause(name: str) -> str:
    check_allowed([name])
    return name


def _block_slug(slug: str) -> str:
    if not re.fullmatch(r"[a-z0-9-]+/[a-z0-9-]+", slug):
        raise ValueError("must name a Prefect block as TYPE/NAME, such as slack-webhook/team")
    return slug


Text = Annotated[str, AfterValidator(_without_nul)]
Name = Annotated[Text, Field(min_length=1, max_length=200)]
Location = Annotated[Text, Field(min_length=1, max_length=4000)]
Words = Annotated[tuple[Text, ...], BeforeValidator(_words)]
Variable = Annotated[str, AfterValidator(_variable)]
Ranks = Annotated[int, Field(ge=1, le=MAX_RANKS)]
AtLeastOne = Annotated[int, Field(ge=1)]


class Section(Options):
    @model_validator(mode="before")
    @classmethod
    def _skip_empty_keys(cls, value: Any) -> Any:
        """A known key with nothing after it keeps its default."""
        if not isinstance(value, dict):
            return value
        return {key: item for key, item in value.items() if item is not None or key not in cls.model_fields}


class StepOptions(Section):
    steps: AtLeastOne | None = None
    strict: bool = False
    args: Words = ()  # added on both sides, for this check alone


class ResumeOptions(Section):
    args: Words = ()  # added for a restart
    after: Annotated[int, Field(ge=0)] = 0  # steps before which no checkpoint is restarted from
    ranks: Ranks | None = None  # of the restart. None: as many


class ReloadOptions(Section):
    ranks: Ranks | None = None  # a further count on which the checkpoints are loaded


_GATE_FIELDS: dict[str, Any] = {name: (gate.options | None, None) for name, gate in GATES.items()}
_RegisteredGates: Any = create_model("_RegisteredGates", __base__=Options, **_GATE_FIELDS)


class Checks(_RegisteredGates):  # type: ignore[misc]
    """A field for each check, those of `gates.registry` among them."""

    steps: StepOptions | None = None
    parity: Parity | None = None
    accuracy: Accuracy | None = None
    speed: SpeedLimits | None = None
    resume: ResumeOptions | None = None
    reload: ReloadOptions | None = None

    @model_validator(mode="before")
    @classmethod
    def _named_is_enough(cls, value: Any) -> Any:
        """`steps:`, `steps: true` and `[steps]` all stand for `steps: {}`."""
        if isinstance(names := _listed(value), list) and all(isinstance(name, str) for name in names):
            return {name: {} for name in names}
        if isinstance(value, dict):
            return {name: {} if options in (None, "true") else options for name, options in value.items()}
        return value

    @model_validator(mode="after")
    def _names_one(self) -> Self:
        if not self.names:
            raise ValueError("names no check, so nothing could pass. Start with `steps: {}`")
        return self

    @property
    def names(self) -> list[str]:
        return sorted((name for name, options in self if options is not None), key=GATES.__contains__)

    @property
    def comparing(self) -> list[str]:
        """The registered gates that need a reference."""
        return [name for name in self.names if name in GATES and GATES[name].needs_reference(getattr(self, name))]


class ContainerOptions(Section):
    """A bare string stands for `image`."""

    image: Location
    runtime: Runtime | None = None
    mounts: Annotated[tuple[Location, ...], BeforeValidator(_listed)] = ()
    options: Words = ()

    @model_validator(mode="before")
    @classmethod
    def _from_image(cls, value: Any) -> Any:
        return {"image": value} if isinstance(value, str) else value


class Side(Section):
    """What the candidate and the reference may each set."""

    script: Location | None = None
    module: Name | None = None
    command: Annotated[Words, Field(min_length=1)] | None = None
    args: Words | None = None
    ranks: Ranks | None = None
    python: Location | None = None
    container: ContainerOptions | None = None
    cwd: Location | None = None
    env: dict[Variable, Text] = Field(default_factory=dict)

    @property
    def programs(self) -> list[str]:
        return [name for name in ("script", "module", "command") if getattr(self, name) is not None]

    @model_validator(mode="after")
    def _one_program(self) -> Self:
        if len(self.programs) > 1:
            raise ValueError(f"has both `{self.programs[0]}` and `{self.programs[1]}`. Keep one")
        return self


class Reference(Side):
    match_batch: bool | None = None  # None: unless its own arguments set another batch


class ExpectedFailure(Section):
    """A bare string stands for `reason`."""

    reason: Annotated[Text, Field(min_length=1)]
    causes: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()  # empty: any

    @model_validator(mode="before")
    @classmethod
    def _from_reason(cls, value: Any) -> Any:
        if isinstance(value, str) and value.lower() in ("true", "false", "yes", "no"):
            raise ValueError("takes the reason why the case fails, in words. Leave it out if the case should pass")
        return {"reason": value} if isinstance(value, str) else value


class CaseEntry(Side):
    name: Name | None = None  # None: the script's
    checks: Checks
    reference: Reference | None = Reference()
    timeout: Positive | None = None
    max_steps: AtLeastOne | None = None
    matrix: dict[Name, Annotated[list[Any], BeforeValidator(_listed), Field(min_length=1)]] = Field(
        default_factory=dict
    )
    history: HistoryFile | None = None
    baseline: BaselineFile | None = None
    seeds: Seeds | None = None
    allow: Annotated[tuple[Annotated[str, AfterValidator(_known_cause)], ...], BeforeValidator(_listed)] = ()
    trackers: bool = False
    secrets: dict[Variable, Name] = Field(default_factory=dict)  # the name of each variable's Secret block
    expect_failure: ExpectedFailure | None = None

    @model_validator(mode="before")
    @classmethod
    def _null_is_none(cls, value: Any) -> Any:
        return value | {"reference": "none"} if isinstance(value, dict) and value.get("reference", 1) is None else value

    @field_validator("reference", mode="before")
    @classmethod
    def _none_is_no_reference(cls, value: Any) -> Any:
        if isinstance(value, str) and value.lower() not in ("none", "false"):
            raise ValueError("must be `none` or a mapping, such as {ranks: 1} or {script: other.py}")
        return None if isinstance(value, str) else value

    @field_validator("seeds", mode="before")
    @classmethod
    def _count_of_seeds(cls, value: Any) -> Any:
        return int(value) if isinstance(value, str) and re.fullmatch(r"-?\d{1,9}", value) else value

    @model_validator(mode="after")
    def _has_a_program(self) -> Self:
        if not self.programs:
            raise ValueError("has nothing to run. Give it a `script` or a `command`")
        return self


class Schedule(Section):
    """A bare string stands for `cron`."""

    cron: str = "0 2 * * *"
    timezone: str = "UTC"

    @model_validator(mode="before")
    @classmethod
    def _from_cron(cls, value: Any) -> Any:
        return {"cron": value} if isinstance(value, str) else value

    @field_validator("cron")
    @classmethod
    def _is_cron(cls, cron: str) -> str:
        try:
            CronSim(cron, datetime.now())
        except CronSimError as error:
            raise ValueError(f'is not a cron line ({error}). "0 2 * * *" is every night at two') from None
        return cron

    @field_validator("timezone")
    @classmethod
    def _is_zone(cls, name: str) -> str:
        if name not in zoneinfo.available_timezones():
            raise ValueError("is not a time zone. Give one such as UTC or Europe/Berlin")
        return name


class Keep(Section):
    """How many of the newest runs keep their logs, traces and written files."""

    runs: AtLeastOne = KEPT_RUNS


class LocalOptions(Section):
    kind: Literal["local"] = "local"
    cpu: bool = False  # leave the GPUs alone
    share_gpu: bool = False  # where there are fewer GPUs than ranks, all of them take one

    @model_validator(mode="after")
    def _one_kind_of_device(self) -> Self:
        if self.cpu and self.share_gpu:
            raise ValueError("has both `cpu` and `share_gpu`. Keep one")
        return self


def _base_address(url: str) -> str:
    if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w.~%+/-]*)?", url):
        raise ValueError("must be like https://files.example.com/instep, with no password, query or space in it")
    return url.rstrip("/")


class SuiteFile(Section):
    name: Name | None = None  # None: the file's
    engine: LocalOptions | SlurmOptions = LocalOptions()
    cases: Annotated[list[CaseEntry], Field(min_length=1)]
    schedule: Schedule = Schedule()
    notify: Annotated[tuple[Annotated[str, AfterValidator(_block_slug)], ...], BeforeValidator(_listed)] = ()
    report_url: Annotated[str, AfterValidator(_base_address)] | None = None  # under which INSTEP_HOME/runs is served
    require_gpus: bool = False
    guard: GuardChoice | None = None  # None: INSTEP_GUARD, or else auto
    keep: Keep = Keep()
    format: AtLeastOne = 1

    @field_validator("engine", mode="before")
    @classmethod
    def _from_kind(cls, value: Any) -> Any:
        """Picks the model here: a union would report each mistake once for every kind."""
        section = {"kind": value} if isinstance(value, str) else value
        kind = section.get("kind", "local") if isinstance(section, dict) else "local"
        if kind not in ("local", "slurm"):
            raise ValueError(f"must be of kind local or slurm, not `{kind}`")
        return (SlurmOptions if kind == "slurm" else LocalOptions).model_validate(section)
