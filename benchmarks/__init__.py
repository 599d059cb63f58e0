"""The command behind each published figure. Run them from the checkout's root: python -m benchmarks.NAME"""
