"""What a suite can say under `engine: {kind: slurm}`."""

import math
import re
import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from instep.errors import MachineError

# instep's own layout of the job rests on these.
_TAKEN = {
    **dict.fromkeys(["job-name", "output", "error", "array", "requeue", "signal", "wrap", "wait"], ""),
    **dict.fromkeys(["ntasks", "ntasks-per-node", "parsable", "clusters"], ""),
    **{name: f" Set the engine's `{name}`" for name in ("nodes", "partition", "account", "qos", "time")},
    "cpus-per-task": " Set the engine's `cpus_per_rank`",
    "gpus-per-node": " Set the engine's `gpus_per_node`",
}


def _one_line(text: str) -> str:
    if re.search(r"[\n\r\0]", text):
        raise ValueError("must be a single line")
    return text


def _long_options(value: Any) -> Any:
    """A mapping, a list or one line, as a list of `--name=value` and `--name`."""
    if isinstance(value, dict):
        names = {str(name).lstrip("-").replace("_", "-"): given for name, given in value.items()}
        wanted = {name: given for name, given in names.items() if str(given).lower() != "false"}
        return [
            f"--{name}" if str(given).lower() in ("true", "none") else f"--{name}={given}"
            for name, given in wanted.items()
        ]
    return shlex.split(value) if isinstance(value, str) else value


def _free_option(option: str) -> str:
    if not (match := re.fullmatch(r"--([a-z][a-z0-9-]*)(=.*)?", option)):
        raise ValueError("must be a long option in one word, such as --mem=32G or --exclusive")
    if match[1] in _TAKEN:
        raise ValueError(f"sets --{match[1]}, which instep sets itself.{_TAKEN[match[1]] or ' Leave it out'}")
    return option


Line = Annotated[str, Field(min_length=1), AfterValidator(_one_line)]
Count = Annotated[int, Field(ge=1, le=4096)]
LongOptions = Annotated[tuple[Annotated[Line, AfterValidator(_free_option)], ...], BeforeValidator(_long_options)]


class SlurmOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    kind: Literal["slurm"] = "slurm"
    partition: Line | None = None
    account: Line | None = None
    qos: Line | None = None
    nodes: Count | None = None  # None: as few as hold the case's ranks
    gpus_per_node: Annotated[int, Field(ge=0, le=4096)] = 0
    gpu_type: Line | None = None
    cpus_per_rank: Count = 1
    time: str = "120"  # for one case, in Slurm's notation
    queue_timeout: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 3600  # seconds
    setup: Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)] = ()
    sbatch: LongOptions = ()
    srun: LongOptions = ()
    python: Line | None = None  # an interpreter on the nodes that has instep; None: this one
    cpu: bool = False  # leave the GPUs alone

    @field_validator("time")
    @classmethod
    def _is_a_time(cls, time: str) -> str:
        if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", time):
            raise ValueError("is not a time as Slurm writes it. Give minutes (90), or [DAYS-]HOURS:MINUTES:SECONDS")
        return time

    @model_validator(mode="after")
    def _type_needs_gpus(self) -> Self:
        if self.gpu_type and not self.gpus_per_node:
            raise ValueError("has a `gpu_type` but asks for no GPUs. Set `gpus_per_node`")
        return self

    def spread(self, ranks: int) -> list[int]:
        """How many of the ranks each node takes."""
        gpus = 0 if self.cpu else self.gpus_per_node
        nodes = min(ranks, self.nodes or (math.ceil(ranks / gpus) if gpus else 1))
        if gpus and ranks > nodes * gpus:
            raise MachineError(
                f"{ranks} ranks need {ranks} GPUs, and the engine asks Slurm for {nodes} x {gpus}. "
                "Raise its `nodes` or `gpus_per_node`."
            )
        return [ranks // nodes + (node < ranks % nodes) for node in range(nodes)]
