backends:
  - {url: "http://127.0.0.1:8101", role: prefill}
  - {url: "http://127.0.0.1:8102", role: decode}
