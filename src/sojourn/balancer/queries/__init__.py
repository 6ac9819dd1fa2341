"""The balancer's answers to requests that change nothing."""
