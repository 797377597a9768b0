"""Keeps summaries of a job that outlive its trace, and answers questions from them."""
