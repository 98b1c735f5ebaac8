# `instep up` registers these, for each suite, narrowed to its deployments. It adds a notification for each of the suite's `notify`
# blocks to those that have a `notice`, and sets the time of the last from the suite's schedule.
- name: "instep: end a run whose heartbeats stop"
  description: With its flow and its worker both dead, a run would stay Running for ever.
  deployments: [nightly, on-demand]
  trigger:
    posture: Proactive
    after: [prefect.flow-run.heartbeat]
    expect:
      - prefect.flow-run.heartbeat
      - prefect.flow-run.Completed
      - prefect.flow-run.Fail
      - prefect.flow-run.Inconclusive
      - prefect.flow-run.Error
      - prefect.flow-run.Failed
      - prefect.flow-run.TimedOut
      - prefect.flow-run.Cancelled
      - prefect.flow-run.Crashed
    for_each: [prefect.resource.id]
    within: 90
  actions:
    - {type: change-flow-run-state, state: CRASHED, message: "Its heartbeats stopped: the flow or its machine died."}

- name: "instep: tell of a run that crashed"
  description: A run that ends with a verdict sends its own notice. One that dies can't.
  deployments: [nightly, on-demand]
  trigger:
    posture: Reactive
    expect: [prefect.flow-run.Crashed, prefect.flow-run.Failed, prefect.flow-run.TimedOut]
    for_each: [prefect.resource.id]
  notice:
    subject: "instep: a run crashed"
    body: "instep: the run {{ flow_run.name }} of {{ deployment.name }} ended without a verdict. {{ flow_run.state.message }} {{ flow_run|ui_url }}"

- name: "instep: tell of a night with no run"
  description: Each nightly run starts the clock again.
  deployments: [nightly]
  trigger:
    posture: Proactive
    after: [prefect.flow-run.Running]
    expect: [prefect.flow-run.Running]
    within: schedule
  notice:
    subject: "instep: no nightly run"
    body: "instep: validate/$nightly has not started on schedule. Check that its worker is up and its schedule is on."
