"""Captures steps on a rank. It makes no collective, draws no random number and changes no tensor."""
