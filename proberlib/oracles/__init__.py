"""Apply pressure and judge the snapshots."""
