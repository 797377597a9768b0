"""Lists the signals that cancel a job."""

import signal

# People, schedulers and launchers end a job with these, so they show no fault of a process.
CANCELLING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
