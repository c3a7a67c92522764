"""The scenario keys of netsim 0.1.0, apart from those of named tables such as groups."""

_SECTIONS = {
    "": "seed rounds cells",
    "server.": "position_m antennas static_power_w design_power_w amplifier_efficiency",
    "devices.": """center_m radius_m speed_mps max_power_dbm amplifier_efficiency circuit_power_w
        rx_power_w idle_power_w battery_j harvest_w restart_fraction hardware frequency_ghz slowdown
        mean_online_s mean_offline_s count mobility velocity_memory_s positions_file groups""",
    "channel.": """model options carrier_ghz reference_gain_db path_loss_exponent rician_k
        shadowing_db shadowing_distance_m fading coherence_rbs coherence_slots noise_dbm
        noise_figure_db csi estimate_error_db pilots_each_block phase_error_deg""",
    "uplink.": """scheme options bandwidth_mhz subcarrier_spacing_khz resource_blocks
        overhead_symbols beamformer beamformer_options gap max_nodes design_fixed_s design_step_s
        power_control truncation_gain_db mse_target select_by_mse bits top_k_fraction allocation
        digital_power snr_gap_db max_bits_per_symbol""",
    "downlink.": "power_dbm bits noise_dbm",
    "control.": "noise_dbm pilot_noise_dbm min_snr_db",
    "scheduling.": "policy options devices_per_round deadline_s probe retry_s",
    "aggregation.": "mode buffer_size period_s staleness_exponent damp_stale server_learning_rate",
    "stop.": "accuracy time_s energy_j",
    "backhaul.": "routers",
    "data.": """dataset path options resize_pixels partition dirichlet_alpha shards_per_device
        size_sigma samples_per_device shift_pixels flip input_shape classes""",
    "model.": """name options initial spiking time_steps encoding leak threshold reset
        reset_gradient surrogate surrogate_scale spike_rate""",
    "training.": """enabled batch_size local_steps local_epochs learning_rate momentum weight_decay
        proximal_mu schedule schedule_rounds final_rate_fraction warmup_rounds precision device
        kernels threads""",
    "evaluation.": "every_rounds max_samples",
}
FORMAT_1_KEYS = {prefix + name for prefix, names in _SECTIONS.items() for name in names.split()}
