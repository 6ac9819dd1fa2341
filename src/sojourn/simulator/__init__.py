"""Replays a trace of jobs under the balancer's policy and under other policies. docs/policy.md has the model."""
