"""The version of the stored formats, and the files of a run directory."""

FORMAT_VERSION = 4  # of checkpoints, prepared data and run directories
RUN_OUTPUT_FILES = (  # metrics.json, which marks a run as finished, is first
    "metrics.json",
    "model.pt",
    "bias_model.pt",
    "results.json",
    "log.jsonl",
    "resume.pt",
)
