"""What can be learnt from stamps and histories: latency, summaries and plots."""
