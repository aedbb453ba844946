"""Wiring of a live desk. Start at `service.TradingService.run_cycle`, which `scheduler` calls each day."""
