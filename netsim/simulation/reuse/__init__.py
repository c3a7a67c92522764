"""Reuse of local training from earlier runs whose learning inputs are identical."""
