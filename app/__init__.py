"""Berth. Every child process imports this file, so it imports nothing."""
