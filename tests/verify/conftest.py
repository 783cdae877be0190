from tests.debug.conftest import no_process_or_file_is_left  # noqa: F401
