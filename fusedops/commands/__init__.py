"""What the subcommands of `fusedops` do."""
