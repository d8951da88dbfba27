#!/usr/bin/env bash
# Run a command where nothing can leave this machine, and nothing outlives it. It needs root.
set -euo pipefail

if [[ ${BERTH_ISOLATED-} != 1 ]]; then
  BERTH_ISOLATED=1 exec unshare --net --uts --pid --fork --kill-child --mount-proc "$0" "$@"
fi
hostname localhost
ip link set lo up
# Slurm resolves no address until there is one besides the loopback's.
ip link add near type veth peer name far
ip address add 192.0.2.1/32 dev near
ip link set near up
ip link set far up
# Not `exec`: as the first process here, this shell reaps the orphans.
"$@"
