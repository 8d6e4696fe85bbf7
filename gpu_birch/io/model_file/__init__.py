"""The model file: its container format, its migrations, and the record of the rows in a model."""

from gpu_birch.io.model_file.container import FileName, ModelFileError, read_header, read_model, write_model
from gpu_birch.io.model_file.migrations import FORMAT_VERSION

__all__ = ["FORMAT_VERSION", "FileName", "ModelFileError", "read_header", "read_model", "write_model"]
