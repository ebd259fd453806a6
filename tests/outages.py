"""Ends a planted outage as soon as a run has begun to wait for it, so that no test sleeps."""

from tfrobust.core.storage.outage import Outages


def back_once_missed(monkeypatch, away, home):
    announce = Outages._announce

    def bring_back(outages):
        if away.exists():
            away.rename(home)
        return announce(outages)

    monkeypatch.setattr(Outages, "_announce", bring_back)
