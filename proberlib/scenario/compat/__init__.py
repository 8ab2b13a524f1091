"""The contract of the shell harness: its variables, lib.sh and the folder that scripts start in."""
