"""What the commands share: flags, errors, tables, run folders and scripts."""
