from tests.runtime.conftest import kernel_cache, private_kernel_cache, tiny  # noqa: F401
from tests.talker import talker  # noqa: F401
from tests.tiny_pair import tiny_pair  # noqa: F401
