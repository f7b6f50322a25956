import re

import numpy as np
import pytest

from qi_models.errors import LoadError
from scripts.recordings import TOLERANCE


def assert_refused(saved, cause, **settings):
    """`...` in `cause` stands for any text."""
    with pytest.raises(LoadError, match=".*".join(map(re.escape, cause.split("...")))) as raised:
        saved.load(**settings)
    assert "\n" not in str(raised.value)


def assert_as_recorded(saved, **settings):
    np.testing.assert_allclose(saved.actions(**settings), saved.case.actions, rtol=0, atol=TOLERANCE)
