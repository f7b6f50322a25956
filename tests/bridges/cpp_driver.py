"""Builds and installs the C++ client, and calls it through cpp/driver.cpp."""

import subprocess
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import msgpack
import numpy as np

from qi_server.client import Refused

ROOT = Path(__file__).parents[2]
ERRORS = {"Refused": Refused, "ConnectionError": ConnectionError, "invalid_argument": ValueError}


@cache
def build(flavor):
    """The folder with the driver and the example, both linked against the installed package."""
    subprocess.run([ROOT / "tests/bridges/build", flavor], check=True)
    return ROOT / f"build/cpp-{flavor}/tests"


def launch(program, *arguments):
    """The sanitizers of GCC 12 cannot live with the address randomisation of newer kernels."""
    return ["setarch", "--addr-no-randomize", program, *arguments]


class Driver:
    """Any other attribute is a command."""

    def __init__(self, process):
        self._input = process.stdin
        self._output = msgpack.Unpacker(process.stdout.raw, unicode_errors="replace")

    def __getattr__(self, command):
        return partial(self._call, command)

    def _call(self, command, *arguments):
        self._input.write(msgpack.packb([command, arguments], default=lambda array: array.ravel().tolist()))
        self._input.flush()
        kind, result = self._output.unpack()
        if kind != "ok":
            raise ERRORS[kind](result)
        return result

    def aim(self, url, key="", ca_file="", timeout=60):
        self.server(url, key, str(ca_file), timeout)

    def see(self, observation):
        self.lock()
        self.clear()
        for key, value in observation.items():
            if not isinstance(value, np.ndarray):
                {str: self.text, int: self.count, bytes: self.encoded_image}[type(value)](key, value)
            elif value.ndim == 3:
                self.image(key, value.tobytes(), *value.shape[:2])
            elif value.ndim == 2:
                self.table(key, value, value.shape[1])
            else:
                self.numbers(key, value)
        self.unlock()


@contextmanager
def driver(flavor):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(launch(build(flavor) / "driver"), **pipes) as process:
        try:
            yield Driver(process)
        except BaseException:
            process.kill()
            raise
        process.stdin.close()
        assert process.wait(60) == 0, "a sanitizer has reported something"
