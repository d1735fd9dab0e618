"""The package's way to NVIDIA's driver, against tests/blackbox/mock_driver.c."""

import os
import subprocess
import sys

from decoded._native import PREFIX

SCRIPT = """
import decoded, numpy as np, pytest
from decoded import _cuda

assert _cuda.find_device("GPU-42424242-4242-4242-4242-424242424242") == 1
with pytest.raises(decoded.NoDevice, match="cannot see"):
    _cuda.find_device("GPU-43434343-4343-4343-4343-434343434343")
with pytest.raises(decoded.DeviceError, match="cuPointerGetAttribute"):
    _cuda.allocation_id(1, 0)
assert _cuda.allocation_id(1, 2**45 + 5) == 2**33
assert _cuda.allocation_range(1, 2**45 + 5) == (2**45, 4096)
source, target = np.arange(4), np.zeros(4, int)
_cuda.copy(1, target.ctypes.data, source.ctypes.data, source.nbytes)
assert target.tolist() == [0, 1, 2, 3]
_cuda.current_stream = lambda device: 2**40
_cuda.wait_for_streams(0)
_cuda.synchronize(1)
_cuda.ignore_captures()
"""


def test_each_call_reaches_the_driver_in_its_devices_context(tmp_path):
    (tmp_path / "libcuda.so.1").symlink_to(PREFIX / "lib/libmock_driver.so")
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "MOCK_GPUS": "AB"}
    said = subprocess.check_output([sys.executable, "-c", SCRIPT], env=env, text=True, timeout=120)
    streams = ["stream (nil) on 1", "stream 0x10000000000 on 0", "stream (nil) on 0"]
    assert said.splitlines() == [*streams, "all on 1", "mode 2"]
