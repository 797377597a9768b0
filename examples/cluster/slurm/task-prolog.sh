#!/bin/sh
# Turns nccl-prof on for every Slurm task and batch script. See docs/guides/cluster.md.
#
# In slurm.conf:  TaskProlog=/opt/nccl-prof/task-prolog.sh
#
# Slurm adds each line "export NAME=value" that this prints to the task's environment.

plugin=/opt/nccl-prof/lib/libnccl-profiler-prof.so
traces=/var/lib/nccl-prof

# A job that chose its own profiler, or "none", keeps it. So does a job that chose its own folder.
if [ -z "${NCCL_PROFILER_PLUGIN-}" ]; then
  echo "export NCCL_PROFILER_PLUGIN=$plugin"
  if [ -z "${NCCL_PROF_DIR-}" ]; then
    echo "export NCCL_PROF_DIR=$traces/{user}-{job}"
  fi
fi

# Any other status would make the task fail.
exit 0
