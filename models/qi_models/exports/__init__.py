"""A network as ONNX: `writer` makes an export, and `reader` opens one as a model. See docs/onnx.md."""

import os

# ONNX Runtime otherwise reports to its maker from the moment that it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
