"""The HTTP around a call: what is checked before the steps run, and how the response is written."""
