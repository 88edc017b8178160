"""The names that checkpoints have on both engines."""

from pegasus import files

# After a checkpoint's prefix come TensorFlow's index file, or the directory that Orbax writes.
INDEX, ORBAX = ".index", ".orbax"
COMMITTED = "commit_success.txt"  # Orbax writes this file last.
AVERAGE = "/ExponentialMovingAverage"  # After the name of a weight.


def remove_checkpoint_file(part: files.Path) -> None:
    """Deletes a file or Orbax's directory, in an order that a kill can safely interrupt."""
    if files.is_own_directory(part):
        (part / COMMITTED).unlink(missing_ok=True)
    files.remove(part)
