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
# `pegasus` must be on the PATH, and the data and --model_dir on storage that the hosts share.
# It trains on JAX if JAX's CUDA build is installed, and otherwise on TensorFlow. Host number N
# listens on port PORT + N (2222), with no authentication.
set -euo pipefail

dry_run=false
if [ "${1-}" = --dry_run ]; then dry_run=true; shift; fi

if [ -n "${SLURM_JOB_NODELIST-}" ]; then
  mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
elif $dry_run; then
  hosts=(first-host second-host)
else
  echo "Error: Submit this with sbatch, or pass --dry_run." >&2
  exit 2
fi

workers=
for index in "${!hosts[@]}"; do
  workers+="${workers:+, }\"${hosts[index]}:$((${PORT:-2222} + index))\""
done

started=()
for index in "${!hosts[@]}"; do
  config="{\"cluster\": {\"worker\": [$workers]}, \"task\": {\"type\": \"worker\", \"index\": $index}}"
  # Without --whole, a step may get only one of the cores that the job has on its node.
  command=(srun --whole --nodes=1 --ntasks=1 "--nodelist=${hosts[index]}" env "TF_CONFIG=$config" pegasus train "$@")
  if $dry_run; then
    echo "${command[*]@Q}"
  else
    "${command[@]}" &
    started+=($!)
  fi
done

# When one host fails the others end by themselves, so waiting for all of them is safe.
status=0
for process in "${started[@]}"; do
  wait "$process" || status=$?
done
exit "$status"
