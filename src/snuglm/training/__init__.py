"""The one loop behind `train` and `sft`."""
