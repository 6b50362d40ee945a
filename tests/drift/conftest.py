from tests.intercept.conftest import _nothing_left_on  # noqa: F401
