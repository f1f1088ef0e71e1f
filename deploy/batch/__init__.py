"""Runs an OpenAI batch file, and resumes it after a kill."""
