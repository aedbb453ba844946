"""The paper broker: accounts, order matching, futures settlement and the rows that record them."""
