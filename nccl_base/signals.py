"""Says what the signals that a job may get stand for."""

import signal

# People, schedulers and launchers end a job with these, so they show no fault of a process.
CANCELLING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
