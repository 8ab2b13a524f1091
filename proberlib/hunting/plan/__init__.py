"""Decides what to send: from flags, a conf or a log to workloads, and from those to the steps of a hunt."""
