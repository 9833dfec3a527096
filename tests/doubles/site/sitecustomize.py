"""On the import path of a test's child processes, which so get the same doubles as the test."""

import doubles

doubles.install_from_environment()
