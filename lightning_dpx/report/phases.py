"""The phases of a training step."""

PHASES = (
    "data",
    "transfer",
    "scatter",
    "replicate",
    "forward",
    "gather",
    "backward",
    "hvp",
    "communication",
    "wait",
    "optimizer",
    "hooks",
    "other",
)

#: Time that is reported beside the step, not in it.
ASIDES = ("validation", "checkpoint")

#: The verdict that a phase leads to when it is the cause.
KIND_OF_PHASE = {
    "data": "input",
    "transfer": "input",
    "scatter": "overhead",
    "replicate": "overhead",
    "forward": "compute",
    "gather": "overhead",
    "backward": "compute",
    "hvp": "curvature",
    "communication": "communication",
    "wait": "straggler",
    "optimizer": "optimizer",
    "hooks": "hooks",
    "other": "overhead",
}
