#!/bin/sh
# Turns nccl-prof on in every enroot container, including those of pyxis. See docs/guides/cluster.md.
#
# Install it as /etc/enroot/hooks.d/50-nccl-prof.sh, and make it executable. Enroot runs it on the
# host, and then applies what it has added to the files $ENROOT_MOUNTS and $ENROOT_ENVIRON.

prefix=/opt/nccl-prof
traces=/var/lib/nccl-prof

# With nofail, the container still starts on a host that lacks one of these folders.
cat >>"$ENROOT_MOUNTS" <<MOUNTS
$prefix $prefix none x-create=dir,bind,ro,nosuid,nodev,nofail
$traces $traces none x-create=dir,bind,rw,nosuid,nodev,noexec,nofail
MOUNTS

# Sets a variable in the container, unless the value is empty or the container has its own.
set_default() {
  if [ -n "$2" ] && ! grep -q "^$1=" "$ENROOT_ENVIRON"; then
    printf '%s=%s\n' "$1" "$2" >>"$ENROOT_ENVIRON"
  fi
}

default_folder="$traces/{user}-{job}"
set_default NCCL_PROFILER_PLUGIN "${NCCL_PROFILER_PLUGIN:-$prefix/lib/libnccl-profiler-prof.so}"
set_default NCCL_PROF_DIR "${NCCL_PROF_DIR:-$default_folder}"
set_default NCCL_PROF_DISABLE "${NCCL_PROF_DISABLE-}"
# The plugin fills in {job} and {user} from these.
set_default SLURM_JOB_ID "${SLURM_JOB_ID-}"
set_default SLURM_JOB_USER "${SLURM_JOB_USER-}"
set_default USER "${USER-}"

# Any other status would stop the container from starting.
exit 0
