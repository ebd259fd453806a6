"""An ONNX backend, in the module form that `onnx.backend.test.BackendTest` takes.

```python
from tfrobust import onnx_backend

outputs = onnx_backend.prepare(model, runtime="onnxruntime").run([images])
```
"""

from tfrobust.segmentation.export.backend import Backend

prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
is_compatible = Backend.is_compatible
is_opset_supported = Backend.is_opset_supported

__all__ = [
    "Backend",
    "is_compatible",
    "is_opset_supported",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]
