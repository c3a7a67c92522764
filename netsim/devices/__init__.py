"""The state of the devices: status, jobs, batteries, availability and processor cost."""
