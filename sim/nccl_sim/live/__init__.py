"""Runs workloads in real time, with ranks that move real data on real devices.

As in NCCL, a device reports when work on a channel starts and ends by writing to *counter rings*.
These are ring buffers of work numbers and timestamps. A polling thread reads them, and tells the
plugin.

To read it from the top down: `job` starts the ranks, and `worker` sets up one of them. `rank` makes
that rank's calls, and `operation` carries out each one. `device_runner` launches the kernels, and
`exchange` sends the messages between them over a `transport`.
"""
