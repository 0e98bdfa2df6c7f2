"""`dlrm explain`: what a model relies on, and how it does on a file."""
