#!/usr/bin/env bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-gpu=8
#SBATCH --mem-per-gpu=64G
#SBATCH --requeue
#SBATCH --open-mode=append
#
# A Slurm job that trains on several hosts. Requeued, it goes on from the last checkpoint.
#
# Usage: sbatch ops/slurm-hosts.sh --params=base --num_shards=8 --model_dir=/shared/run ...
#        ops/slurm-hosts.sh --dry_run TRAIN_FLAGS...
#
# `pegasus` must be on the PATH, with JAX, and the data and --model_dir on storage that the hosts
# share. The hosts listen at the addresses of their Slurm network, with no authentication.
# JAX_COORDINATOR_PORT sets the first host's port, which otherwise follows from the job's id.
set -euo pipefail

# Without --whole, a step may get only one of the cores that the job has on its node.
command=(srun --whole pegasus train)

if [ "${1-}" = --dry_run ]; then
  command+=("${@:2}")
  echo "${command[*]@Q}"
elif [ -n "${SLURM_JOB_NODELIST-}" ]; then
  exec "${command[@]}" "$@"
else
  echo "Error: Submit this with sbatch, or pass --dry_run." >&2
  exit 2
fi
