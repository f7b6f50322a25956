import os

import pytest
import torch
from hypothesis import settings

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
for name in [name for name in os.environ if name.upper().startswith("QI_")]:
    del os.environ[name]
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # It takes a quarter of the time to compile a kernel.
torch.set_num_threads(1)

settings.register_profile("qi", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("qi")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


def _forbid_skip(node, report):
    if report.skipped and os.environ.get("CI") and not node.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"In CI only GPU tests may skip: {report.longrepr}"
        vars(report).pop("wasxfail", None)
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _forbid_skip(item, (yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return _forbid_skip(collector, (yield))
